"""Rules as learning algorithms: exact steps, minibatches and streams."""
