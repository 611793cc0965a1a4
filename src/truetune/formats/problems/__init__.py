"""Problems for kernel writers, as SOL-ExecBench, FlashInfer and GPU MODE store them."""
