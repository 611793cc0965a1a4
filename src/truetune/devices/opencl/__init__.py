"""Any device with an OpenCL driver."""
