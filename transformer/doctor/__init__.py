"""The checks of `mindseq doctor`, which compare results on this device with known answers."""
