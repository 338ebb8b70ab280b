// A message's content, which is a string or a list of text and image parts.

const partsOf = ({ content }) => (Array.isArray(content) ? content : [{ text: content ?? "" }]);

export const textOf = (message) => partsOf(message).flatMap((part) => part.text ?? []).join("\n");

export const imagesOf = (message) => partsOf(message).flatMap((part) => part.image_url?.url ?? []);

export function contentOf(text, images) {
  if (!images.length) return text;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}
