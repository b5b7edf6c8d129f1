"""Images to latents and back. A codec is public and frozen, and treats each image on its own."""
