"""DeepSeek's Janus-Pro, through the classes of `transformers`."""
