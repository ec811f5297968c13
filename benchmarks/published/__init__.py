"""Checks of published models, and stand-ins of their real classes."""

from models.io import remote_code

remote_code.switch_off("diffusers")  # These modules and their tests import the libraries directly.
