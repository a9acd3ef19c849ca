# Which errors can be a root cause. A pattern is text, or /regex/, that is looked for in `Type: message`.
# Files in your own conf/causes/ add to these lists. See docs/causes.md.

# These only report that something else failed. One is the cause only if the log has no better error.
wrappers:
  # Messages that point to another error
  - /(?i)\b(see|check|look at|refer to)\b.{0,40}\b(root cause|stack ?trace|logs? (above|for)|(error|exception)s? above)/
  - /(?i)look up to see its traceback|see above for|because of the following error/
  - Traceback (most recent call last)
  # vLLM and SGLang
  - /^(EngineDeadError|EngineGenerateError|AsyncEngineDeadError|MQEngineDeadError|MQClientClosedError)\b/
  - EngineCore encountered an issue
  - /Engine (core initialization|process) failed/
  - /WorkerProc initialization failed|Worker failed with error|Executor failed/
  - /Background loop (has errored|is stopped)|Engine loop (has died|is not running)/
  - /Call to \w+ method failed|Error raised in subprocess|Error in model execution/
  - failed to be inspected
  - '/^RuntimeError: cancelled$/'
  - /(?i)\b(server|engine|worker|process|proc|scheduler|actor)\b.{0,60}\b((exited|died|terminated) (unexpectedly|abruptly|before|during|with (exit|code|status))|is dead)/
  - /Server failed to start in time|Initialization failed\. Please see|Capture cuda graph failed/
  # lm-evaluation-harness, whose traceback lacks the server's reply
  - /^(ClientResponseError|ContentTypeError|HTTPError)\b.*\/v1\/(chat\/)?completions/
  # Ray
  - /^(RayTaskError|RayActorError|ActorDiedError|ActorUnavailableError|WorkerCrashedError)\b/
  - /^(UserCodeException|RayDataUserCodeException|SystemException|TrainingFailedError|WorkerGroupError)\b/
  - /The actor died|failed to import on the worker/
  # torch
  - /^(BackendCompilerFailed|InductorError|InternalTorchDynamoError|LoweringException|SubprocException)\b/
  - /^(ChildFailedError|ProcessRaisedException|ProcessExitedException)\b/
  - /Caught \w+ in (DataLoader worker|replica|pin memory)/
  # Launchers and build tools
  - /^Error. .*(srun. error|make(\[\d+\])?. \*\*\*|ninja. build stopped|Process completed with exit code)/
  # Python
  - /^(_?RemoteTraceback|BrokenProcessPool|(Base)?ExceptionGroup|RetryError)\b/
  - /^CalledProcessError. Command .* (returned non-zero exit status|died with)/
  - /^AssertionError\b.*(\b(returncode|exit_?code)\b|failed when called with args)/

# Errors that a process gets when another one fails. One is the cause unless another error explains it.
symptoms:
  - /^(TimeLimit|JobCancelled|SignalException)\b/
  - /^(EOFError|BrokenPipeError|Connection(Reset|Refused|Aborted)Error|RemoteDisconnected|Empty)\b/
  - /^(TimeoutError|GetTimeoutError|RayChannelError|RayChannelTimeoutError|DistStoreError)\b/
  - /^(APIConnectionError|InternalServerError|ServerDisconnectedError|ServerNotReady|RemoteProtocolError)\b/
  - /^RequestFailed\b/
  - /Connection (closed|reset) by (peer|remote)|Connection was likely closed|[Ff]ailed to recv|Broken pipe/
  - /Watchdog caught collective operation timeout|Timed out waiting|wait timeout after|Socket Timeout/
  - /remote process exit|NCCL communicator was aborted|Application timeout caused pair closure/

# Never a cause. These are also looked for in the line before a traceback, and in its files' paths.
noise:
  - /^(KeyboardInterrupt|SystemExit|GeneratorExit|CancelledError|ClientDisconnect)\b/
  # Ascend's compiler processes print this when their program ends.
  - main process disappeared
  # llama.cpp answers one request with this error.
  - '/^Error: .*\bsend_error: task id/'
  # Ctrl-C under torchrun, and scancel
  - '/^SignalException: .* got signal: 2$|^Error: .*(JOB|STEP) \S+ ON \S+ CANCELLED AT/'
  - /^Exception ignored\b|^Error in (atexit|sys\.excepthook)|^--- Logging error ---/
  - /Event loop is closed|(after|at) interpreter shutdown|sys\.meta_path is None/
  - /^(ContextTerminated|ZMQError. Context was terminated)/
  - /Fatal Python error.*(finalizing|interpreter shutdown)/
  - multiprocessing/resource_tracker.py
  - vllm/usage/usage_lib.py
  # vLLM 0.10 and 0.11 print this at the end of healthy runs too.
  - /Engine core proc \S+ died unexpectedly, shutting down client/

# Lines that come before a traceback and show that the engine will not recover.
fatal:
  - /(EngineCore|WorkerProc) (failed|hit an exception|encountered a fatal error)/
  - /(Scheduler|TpModelWorkerClient|DataParallelController|DetokenizerManager) hit an exception/
  - /Exception in (worker|ModelTpServer)|Error executing method|Engine background task failed/
  - /Exception raised in creation task|A worker died or was killed|RayWorkerProc failed/
