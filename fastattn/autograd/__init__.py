"""Connects the back ends to autograd, tracers, transforms and DTensor."""
