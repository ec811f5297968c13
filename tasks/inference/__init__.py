"""Using a trained model: from Python, the command line, a batch, a web page or a server."""
