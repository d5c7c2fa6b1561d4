"""Each library's way to each quantity. A contestant takes ``(model, x, y, lossfunc)`` and returns a `Job`.

The peers are imported where they are used, so that backjac alone can be measured without them.
"""
