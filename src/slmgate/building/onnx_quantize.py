"""An unquantized ONNX graph to a quantized one, with ONNX Runtime's own quantizers."""

from pathlib import Path

from slmgate.backends.onnx import import_onnxruntime

_BLOCK_SIZE = 32


def quantize(source: Path, target: Path, quantization: str) -> None:
    """INT8 quantizes the weights and, at run time, the activations. Q8 and Q4 quantize only the weights, in blocks."""
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # Given a path, the quantizers would write temporary files beside the source.
    model = onnx.load(source)
    if quantization == "INT8":
        # With signed weights, the sums overflow on x86 CPUs without VNNI.
        quantize_dynamic(model, target, weight_type=QuantType.QUInt8, per_channel=True, use_external_data_format=True)
        return
    quantizer = MatMulNBitsQuantizer(model, bits=int(quantization[1:]), block_size=_BLOCK_SIZE, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target), use_external_data_format=True)
