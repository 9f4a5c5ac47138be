"""The files of other engines that the quantizer can write."""
