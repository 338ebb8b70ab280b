"""What the frontend and the engine share: typed requests and outputs, sampling fields and grammar writing."""
