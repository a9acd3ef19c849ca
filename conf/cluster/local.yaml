# This machine as detected, with a private embedded Ray.
address: null
