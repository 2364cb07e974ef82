"""The resolver for paths and URLs that every reader and writer uses, and output directories."""
