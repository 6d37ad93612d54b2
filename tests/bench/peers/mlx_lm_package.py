"""mlx-lm's converter, with its defaults. It takes no calibration data.

usage: mlx_lm_package.py MODEL ROWS.jsonl OUTPUT BITS GROUP_SIZE
"""

import sys


def main(model_folder, _rows, output, bits, group_size):
    sys.modules["torch"] = None  # as in tools/mlx_judge.py
    from mlx_lm import convert

    convert(model_folder, output, quantize=True, q_bits=int(bits), q_group_size=int(group_size))


if __name__ == "__main__":
    main(*sys.argv[1:])
