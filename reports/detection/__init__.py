"""Change-point detection in many noisy series at once. It knows nothing of models or metrics.

The stages, each in its own module:

1. `panel`: the input, which is the logarithms of the values and what changed at each run.
2. `common`: the machine's effect on all series is split from each series' own behaviour.
3. `noise` and `segmentation`: a noise model is fitted, with the spikes, steps and drift that it
   cannot explain.
4. `envelope`: a second test, with no model of the noise, finds series that left their old range.
5. `edges` and `excursions`: the history's ups and downs show how often noise mimics a step.
6. `confirmation`: each `step` is trusted, or given a reason for doubt.
7. `shifts`: the steps of each series are summed up as one change over a window.
"""
