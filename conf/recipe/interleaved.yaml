# Views of every second element, so that no stride is 1. The gaps hold NaN.
layout: interleaved
