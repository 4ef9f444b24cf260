"""The kernels again, in Gluon, for Hopper and bf16. Their twins in the folder above give the maths, and run elsewhere.

Triton decides for itself when a tile is loaded and where it is held, and in these kernels it waits and spills.
Here every tile is copied to shared memory well before it is needed, and read from there. Loops have `disable_licm`,
since the addresses that the compiler would move out of them do not fit in the registers.
"""
