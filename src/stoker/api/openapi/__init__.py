"""The OpenAPI document that describes every route."""
