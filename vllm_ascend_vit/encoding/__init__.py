"""Turn many image and video files into one file of embeddings."""
