"""COCO reading and writing, and conversion of published data sets."""
