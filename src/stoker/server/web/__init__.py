"""The web page: plain files in `page/`, which use only the public routes."""
