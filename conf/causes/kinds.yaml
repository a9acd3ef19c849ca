# The kind of a cause is that of the first entry whose conditions all hold, or else `bug`.
# Entries in your own conf/causes/ are tried before these. See docs/causes.md.
kinds:
  - kind: compile
    error: failed to get the hash of the compiled graph

  # A test's own assertion, whatever its message mentions. A library's assertion is classified further down.
  - kind: assertion
    error: /^AssertionError\b/
    raised_in:
      - /^(?!.*(-packages/|(^|/)(vllm|sglang|ray|torch|transformers)/))/
      - /(^|/)(tests?|testing|_pytest|matrixrun)/|(^|/)test_\w+\.py$/
  - kind: assertion
    error: /^Failed:(?! Timeout)/
  - kind: hang
    error: '/^(Failed: Timeout|TimeLimit:)/'
  - kind: compile
    error: '/^CompilerError: (?!.*Killed signal)/'
  - kind: crash
    error: /^(SignalException|JobCancelled|HeapCorruption):/
  - kind: cuda
    error: /^GpuFault:(?!.*OUT_OF_RESOURCES)/

  - kind: oom
    error:
      - /^(OutOfMemoryError|_?(Array)?MemoryError|bad_alloc|ObjectStoreFullError)\b/
      - /(?i)out of memory|can(no|')t allocate memory|not enough memory|oom[-_]kill|std::bad_alloc/
      - /_ALLOC_FAILED|OUT_OF_MEMORY|RESOURCE_EXHAUSTED|cudaErrorMemoryAllocation/
      - /OUT_OF_(DEVICE_MEMORY|HOST_MEMORY|RESOURCES)|OutOf(Device|Host)Memory|[Ff]ailed to allocate|Killed signal terminated program/
      - /running low on memory|killed due to memory pressure/
      - /No available memory for the cache blocks|KV cache is needed|can be stored in KV cache/
      - /(Free|Available) memory on .{0,80} is less than|memory capacity is unbalanced/

  - kind: port
    error: /(?i)address already in use|EADDRINUSE|port \S+ is (already )?in use|port is already allocated/

  - kind: access
    error:
      - /^(GatedRepoError|(Repository|Revision|RemoteEntry|Entry)NotFoundError|DisabledRepoError)\b/
      - /^(PermissionError|AuthenticationError|LocalTokenNotFoundError|NoCredentialsError)\b/
      - /\b40[134] (Client Error|Unauthorized|Forbidden|Not Found)|(HTTP Error|[Ss]tatus( code)?|Error code)[:=]? ?40[134]\b/
      - /gated repo|not a valid model identifier|Invalid (user token|credentials|repository ID)/
      - /Permission denied|AccessDenied|outgoing traffic has been disabled|^OfflineModeIsEnabled/

  - kind: resources
    error:
      - /No space left on device|Too many open files|Disk quota exceeded|can't start new thread/
      - /Insufficient space in /dev/shm/
      - /creating shared memory segment|insufficient shared memory|Resource temporarily unavailable/
      - /(?i)exceeds the total number of available|larger than the number of available|placement group/
      - /No CUDA GPUs are available|no CUDA-capable device|invalid device ordinal|Found no NVIDIA driver/
      - /busy or unavailable|Failed to infer device type|local rank \d+ is out of bounds/
      - /No (HIP|ROCm|XPU|NPU|suitable|available)? ?(GPU|device|accelerator)s?\b.{0,40}(available|found|detected)/
      - /(?i)\b(CUDA|GPU|XPU|NPU|HPU|ROCm)( device)?s? (is |are )?(not available|unavailable)|no ROCm-capable|device count is zero/
      - /Attempting to deserialize object on a CUDA device|[Qq]uota exceeded|Thread creation failed/
      - /^(OutOfDiskError|ResourcesPending|(Task|Actor)UnschedulableError)\b/

  - kind: cuda
    error: /illegal (memory access|instruction was)|device-side assert|unspecified launch failure|ECC error/

  - kind: dependency
    error: /^(ModuleNotFoundError|ImportError|PackageNotFoundError|LoaderError|CommandNotFound)\b|No module named|cannot import name|OMP. Error .15/

  - kind: distributed
    error:
      - /^(Dist(Backend|Store|Network)?Error|RayChannel\w*Error|Rendezvous\w*Error)\b/
      - /^(NodeDiedError|OwnerDiedError|ObjectLostError|LocalRayletDiedError)\b/
      - /[NHRX]CCL (function )?(error|communicator|operation)|nccl[A-Z]\w+Error|\b[Gg]loo\b|TCPStore|collective operation|MPI error/
      - /RPC call to \w+ timed out|(Timed out|Did not receive).{0,60}(engine|front-end|clients|ranks?)\b/
  - kind: distributed
    error: /^(Timeout|Connection\w*|BrokenPipe|EOF)Error\b|(?i:timed out)/
    raised_in: /(torch|vllm|srt)/distributed/|vllm/(v1/)?executor//

  - kind: network
    error:
      - /\b(408|429|5\d\d) (Client Error|Server Error|Too Many|Internal Server|Bad Gateway|Service Unav|Gateway Time)/
      - /(HTTP Error|[Ss]tatus( code)?|Error code)[:=]? ?(408|429|5\d\d)\b|Too Many Requests|(?i:rate limit)/
      - /^(Connection\w*Error|Connect(Error|Timeout\w*)|Read(Error|Timeout\w*)|NewConnectionError|gaierror)\b/
      - /^(MaxRetryError|NameResolutionError|ProxyError|SSL\w*Error|URLError|ChunkedEncodingError)\b/
      - /^(IncompleteRead|RemoteDisconnected|(Remote)?ProtocolError|ClientConnector\w*Error|APIConnectionError)\b/
      - /Connection (reset|refused|aborted|timed out)|Network is unreachable|No route to host/
      - /name resolution|Name or service not known|couldn't connect to|CAS service error/
      - '/(?i)read (operation )?timed out|^(TimeoutError|timeout): timed out/'
  - kind: network
    error: /^TimeoutError\b/
    through: /(urllib3?|httpx|httpcore|aiohttp|huggingface_hub)/|/(socket|ssl)\.py/

  - kind: dependency
    error:
      - /undefined symbol|cannot open shared object file|GLIBC(XX)?_[\d.]+' not found|binary incompatibility/
      - /module '[\w.]+' has no attribute|'_OpNamespace' .*has no attribute|operator \S+ does not exist/
      - /driver on your system is too old|driver version is insufficient/
      - /Transformers does not recognize this architecture|is already used by a Transformers config/
      - /(?i)please (try to )?(install|upgrade|update)|pip install|is not installed|requires the \S+ (library|package)/

  - kind: compile
    error:
      - /^(BackendCompilerFailed|InductorError|\w*TorchDynamo\w*|LoweringException|CppCompileError|Unsupported):/
      - /^(CompilationError|NoTritonConfigsError|PTXASError|OutOfResources|LLVMError|InvalidCxxCompiler)\b/
      - /Ninja build failed|Error building extension|Failed to find C compiler|PassManager::run failed/
      - /\b(nvcc|ptxas|ninja|gcc)\b|torch_compile_cache|torchinductor_|\.triton/cache/

  - kind: config
    error: Cannot re-initialize CUDA in forked subprocess

  - kind: cuda
    error:
      - /(?i)\b(CUDA|HIP|cuDNN|cutlass)( driver| runtime| unknown)? (error|failure)\b|Triton Error \[/
      - /^(AcceleratorError|CUDAError|NVMLError\w*)\b|CU(BLAS|DNN|SOLVER)_STATUS_|no kernel image/
      - /CUDA driver initialization failed|cudaGetDeviceCount|CUDA_ERROR_/
      - /UR_RESULT_ERROR_|ZE_RESULT_ERROR_|HSA_STATUS_ERROR|hipError[A-Z]|HIPBLAS_STATUS_|(roc|hip)BLAS error|ACL stream synchronize failed/

  - kind: compile
    through: /torch/_inductor/|triton/(compiler|backends)/|triton/runtime/(build|cache)|flashinfer/jit//
    raised_in: /torch/_(inductor|dynamo|functorch)/|triton/|flashinfer/jit/|/lib/python[\d.]+/(?!\w+-packages)/

  - kind: crash
    error:
      - /^(SIG[A-Z0-9]+|WorkerDied|FatalError|CheckFailed|Panic|PanicException):/
      - /^(\w*EngineDeadError|RayActorError|ActorDiedError|WorkerCrashedError|BrokenProcessPool)\b/
      - /^(ChildFailedError|ProcessExitedException)\b|terminate called$|\] Assertion failed\b/
      - /Engine (core initialization|process) failed|WorkerProc initialization failed|Executor failed/
      - '/^RuntimeError: cancelled$/'
      - /(?i)\b(server|engine|worker|process|proc|scheduler|actor)\b.{0,60}\b((exited|died|terminated) (unexpectedly|abruptly|before|during|with (exit|code|status))|is dead)/

  - kind: config
    error:
      - /^(\w*ValidationError|UsageError|Argument\w*Error|\w*Config\w*(Error|Exception))\b/
      - /divisible by|max_model_len|maximum (model|context) length|max_num_batched_tokens|Unrecognized (model|config)/
      - /unknown model architecture|exceeds the available context size/
  - kind: config
    error: /^(Value|Runtime|NotImplemented|Assertion|OS)Error. (?i:.*(not (yet |currently |be )?(support|compatible)|unsupported|only support|incompatible|does not appear to have|no module or parameter named))/
  - kind: config
    error: /^(Value|Type|NotImplemented|Assertion)Error\b/
    raised_in: /(vllm|srt)/(config|engine/arg_utils|server_args|platforms|transformers_utils/config|sampling_params)/
  - kind: config
    error: /Cannot find any model weights|were not initialized from checkpoint|size mismatch for/
  # An engine raises ValueError to reject its arguments. These few come from Python itself.
  - kind: config
    error: /^ValueError. (?!.*(to unpack|invalid literal|not in list|could not (broadcast|convert)|empty|truth value))/
    raised_in: /(^|/)(vllm|sglang)//

  - kind: hang
    error: /^(TimeoutError|TimeoutExpired|GetTimeoutError)\b|Engine iteration timed out|^WatchdogTimeout\b|Watchdog timeout/
