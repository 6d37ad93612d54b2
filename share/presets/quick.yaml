# 8 bits, rounded to nearest. It needs no calibration, and so no forward pass.

method: rtn
scheme: W8A16
