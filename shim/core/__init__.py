"""The precision core: policy, casts, models, scalers, gradients and masters. It knows nothing of Apex's names."""
