"""Putting queries to a model: from arguments, files, a prompt loop, Ray or a web page."""
