"""YOLO and Darknet data sets: configs, label files and the reader that combines them."""
