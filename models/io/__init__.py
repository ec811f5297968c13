"""Reading a model: its files, its weights, its adapters and the published models that it names."""
