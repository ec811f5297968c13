"""A web page for trying models, alone or two side by side.

`static/` is the page, which needs no build and fetches nothing from elsewhere. `server` has its
routes, `model_cache` keeps its models open, and `handlers` does what each of its tabs asks.
"""
