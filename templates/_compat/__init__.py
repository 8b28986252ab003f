"""Every private name of TensorFlow and Keras, and all that exists for one version of them or of Python."""
