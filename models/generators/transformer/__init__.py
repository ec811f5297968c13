"""The autoregressive, DALL-E style family."""
