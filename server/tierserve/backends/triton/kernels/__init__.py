"""The kernels. Whatever changes between steps they read from device memory, so a graph can replay them.

Two rules hold throughout.

A row's features past its tier's width, and all padding rows, hold stale data. They are masked when
loaded, never multiplied by zero, since 0 × NaN is NaN.

With DEPENDENT set, a kernel starts while those before it still run. Until `gdc_wait` it may read
only weights and the step descriptor, and may write nothing. Every program waits, even one with no
work: else its kernel could end early, and the next would take the one before for finished.
"""
