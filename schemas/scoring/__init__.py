"""Box and mask metrics under the COCO and LVIS protocols.

Box scoring defers its imports of `Boxes` and the format readers: they load Arrow, which would take a quarter of a short
`score` command's time.
"""
