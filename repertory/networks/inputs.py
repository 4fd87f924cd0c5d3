from protocol.inputs import Input, Parts, input_of, legal_input, network_input, tensors_of

__all__ = ["Input", "Parts", "input_of", "legal_input", "network_input", "tensors_of"]
