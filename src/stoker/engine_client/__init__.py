"""The frontend's side of the engines: starting them, routing requests to them and recovering from their crashes."""
