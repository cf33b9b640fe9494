"""The story of one training step. Read `backward`, `clip` and `step`, in that order.

`initialize` casts the models, and gives each optimizer an `OptimizerRecord`. At O2 it also puts a float32 master
in the optimizer's groups for each half weight. Then each step goes:

1. `backward.scaled`, which is `amp.scale_loss`. The gradients of earlier passes are set aside, and the script gets
   the loss times the scale. When its block ends, the new gradients are divided by the scale and added to the earlier
   ones; a half weight's go to its master. If any is not finite, on any rank, the scale is halved and a flag is set.
2. `clip.clip`, if the script clips. The norms are known from unscaling, and the multiplication waits for the step.
3. `step.step`, which is `optimizer.step`. Edits of the weights reach the masters. Unless the flag is set, the
   masters are updated and rounded into the weights. Then their gradients are dropped.

On a GPU none of this waits for the device: the scale and the flag live there, and the kernels obey the flag.

The other files serve these three. `block` holds the gradients during a pass, `closures` runs `step(closure)`, `upkeep`
follows what scripts do between calls, and `takeover` and `restore` put shim's methods on an optimizer and take them
off. Warnings, graph capture and diagnosis only listen, through `core.events`.
"""
