"""Reading a user's dataset, whatever its layout, as records of an image with its captions.

`listing` finds the files that a source names. `registry` chooses one of the `layouts` for them, and
that layout turns the files into the types of `base`. The other modules serve the layouts: they read
`tables`, find captions among a row's fields, and judge their wording. `extras` leaves out what is
not to be trained on, and `masks` pairs the masks among that with their images.
"""
