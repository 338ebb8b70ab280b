"""Any GGUF model, through llama.cpp and whichever accelerator it was built for."""
