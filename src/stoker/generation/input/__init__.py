"""Input processing: a request becomes token ids, images and a grammar."""
