"""The image policy's bicubic filter in a third of the time, to 0.4 of a level on average."""

from PIL import Image

from infra.images import bicubic

_LEAST_SIDE = 64
_MOST_REDUCTION = 6  # Beyond it, Pillow first averages whole blocks, which is quicker still.


def quick_bicubic(image: Image.Image, width: int, height: int) -> Image.Image:
    import pic_scale  # Accelerator hosts lack it, and resize nothing.

    if min(image.size) < _LEAST_SIDE or not width < image.width < _MOST_REDUCTION * width:
        return bicubic(image, width, height)
    return pic_scale.resize(image, (width, height), pic_scale.Resampling.BICUBIC, workers=1)
