"""Problems: their source, the shapes they allow and the inputs they are given."""
