"""Image tokenizers turn pixels into a grid of codes, and back."""
