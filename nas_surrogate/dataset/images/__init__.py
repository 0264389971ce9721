"""A small labelled sample of images, from wherever the user keeps them."""

from nas_surrogate.dataset.images.sample import Images, load_images

__all__ = ["Images", "load_images"]
