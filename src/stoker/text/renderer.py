"""Renders one request's conversation, fitted to what its template supports."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from stoker.text import history, omissions, preambles
from stoker.text.capabilities import INLINE, TemplateCapabilities
from stoker.text.image_placeholders import TextPlaceholders
from stoker.text.template import ChatTemplate, Message


@dataclass
class Renderer:
    template: ChatTemplate
    capabilities: TemplateCapabilities
    variables: dict[str, Any]
    images: TextPlaceholders | None

    def render(self, messages: list[Message], tools: list[Message] | None) -> str:
        """Returns marked text, and warns of what it lacks."""
        messages = history.fit_roles(messages, self.capabilities)
        text = self._render_keeping_reasoning(messages, tools)
        if self.capabilities.reasoning_field == INLINE and self._closes_reasoning(text):
            # With thinking off, the template adds empty reasoning to each earlier reply, so a reply's own is left out.
            text = self._render_keeping_reasoning(
                [history.without(one, "reasoning_content") for one in messages], tools
            )
        omissions.check_prompt(text, messages, tools or [], self._expected_parts)
        return text

    def _render_keeping_reasoning(self, messages: list[Message], tools: list[Message] | None) -> str:
        """Turns on the template's switch for keeping reasoning, from the first reply that has any."""
        switches = self.capabilities.keep_reasoning_switches
        first = next((index for index, message in enumerate(messages) if "reasoning_content" in message), None)
        if self.variables.get("enable_thinking") is False:
            first = 0  # the switch also keeps the empty reasoning with which each reply began
        if first is None or not switches:
            return self._render(messages, tools, self.variables)
        variables = switches | self.variables
        text = self._render(messages, tools, variables)
        earlier = messages[:first]
        if not any(message["role"] == "assistant" for message in earlier):
            return text
        # The prefix cache has the earlier replies as rendered without the switch, so that rendering is kept.
        rewritten = self._render(earlier, tools, variables)
        if not text.startswith(rewritten):
            return text
        return self._render(earlier, tools, self.variables) + text[len(rewritten) :]

    def _render(self, messages: list[Message], tools: list[Message] | None, variables: dict[str, Any]) -> str:
        capabilities, images = self.capabilities, self.images

        def render(messages: list[Message]) -> str:
            messages = [history.place_reasoning(one, capabilities, has_tools=bool(tools)) for one in messages]
            plain = partial(self.template.render, tools=tools or capabilities.no_tools, variables=variables)
            if images and capabilities.writes_images(images.template_text):
                return images.render_as_parts(messages, plain)
            return plain(messages)

        has_preambles = any("tool_calls" in message and message["content"] for message in messages)
        if has_preambles and not capabilities.shows_preambles and (fmt := capabilities.call_format) and fmt.triggers:
            mark, separator = self.template.controls.mark, capabilities.before_calls
            return preambles.render_with_preambles(messages, render=render, fmt=fmt, separator=separator, mark=mark)
        return render(messages)

    def _closes_reasoning(self, text: str) -> bool:
        fmt = self.capabilities.reasoning
        return fmt is not None and text.rstrip().endswith(self.template.controls.mark(fmt.close))

    def _expected_parts(self, text: str) -> list[str]:
        for command in self.capabilities.commands:
            text = text.replace(command, "")
        return self.images.texts_between(text) if self.images else [text]
