"""The routes of llama.cpp's server that editors and lm-eval call."""
