"""The kernels. Whatever changes between steps they read from device memory, so a graph can replay them.

Two rules hold throughout.

A row's features past its tier's width, and all padding rows, hold stale data. They are masked when
loaded, never multiplied by zero, since 0 × NaN is NaN.

With DEPENDENT set (programmatic dependent launch), a kernel starts while those before it still run.
Until `gdc_wait` it may read only weights, the step descriptor and the page table, and may write
nothing. Those were uploaded before `embed`, which is first in every step and is not DEPENDENT.
Every program waits, even one with no work. Otherwise its kernel could end before the previous one,
and the next kernel would read results that are not ready.
"""
