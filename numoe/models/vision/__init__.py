"""Image encoders. An image is cut into pictures, and an encoder turns each picture into rows for a language model."""
