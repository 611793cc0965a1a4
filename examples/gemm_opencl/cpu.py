"""The same GEMM for a CPU's driver, such as PoCL: 72 configs at 512 cubed."""

from job import gemm_job

job = gemm_job("cpu", 512, {"BX": [8, 16], "BY": [4, 16], "TM": [2, 4, 8], "TN": [2, 4, 8], "BK": [16, 32]})
