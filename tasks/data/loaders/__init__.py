"""PyTorch loaders for other people's trainers. `tasks.data` exports what is public."""
