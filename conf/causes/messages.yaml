# Errors that are printed as one line, with no traceback. See docs/causes.md.
# A line must contain the entry's `text`. The message is the group of `match`, or else the line from `text` on.
messages:
  # Collectives and watchdogs
  - {type: DistBackendError, text: "watchdog thread terminated with exception", match: "/exception: (.+)/"}
  - {type: DistBackendError, text: Watchdog caught collective operation timeout}
  - {type: WatchdogTimeout, text: "atchdog timeout (", match: '/([Ww]atchdog timeout \((?!.*soft=True).+)/'}

  # Memory
  - {type: OutOfMemoryError, text: killed due to memory pressure, match: '/(\d+ Workers \(tasks . actors\) .+)/'}
  - {type: OutOfMemoryError, text: "kill event", match: '/(Detected \d+ oom[-_]kill event.*)/'}
  - {type: OutOfMemoryError, text: "ut of memory: Killed process", match: "/([Oo]ut of memory: .+)/"}
  - {type: OutOfMemoryError, text: OOMKilled, match: '/^(?:(?:Reason|reason): +"?|\S+ +\d+\/\d+ +)(OOMKilled)/'}
  - {type: OutOfMemoryError, text: "error: ", match: '/^(?:srun|slurmstepd)\S*: error: (.*(?:Out Of Memory|[Ee]xceeded .*memory limit).*)/'}
  - {type: OutOfMemoryError, text: ErrorOutOf, match: '/(\S+ ErrorOutOf(?:Device|Host)Memory.*)/', effect: survivable}

  # Job schedulers
  - {type: TimeLimit, text: " DUE TO TIME LIMIT", match: '/((?:JOB|STEP) \S+ ON .+ DUE TO TIME LIMIT)/'}
  - {type: JobCancelled, text: " DUE TO ", match: '/((?:JOB|STEP) \S+ ON .+ DUE TO (?:PREEMPTION|NODE FAILURE|JOB REQUEUE))/'}
  - {type: TimeLimit, text: "PBS: job killed: walltime"}
  - {type: TimeLimit, text: has exceeded the maximum execution time, match: "/^(The job .+)/"}

  # Accelerators' drivers, which then abort the process
  - {type: GpuFault, text: Memory access fault by GPU}
  - {type: GpuFault, text: HW Exception by GPU}
  - {type: GpuFault, text: Segmentation fault from GPU}
  - {type: GpuFault, text: "aborting with error", match: '/((?:Queue|Device::callbackQueue) .*aborting with error.+)/'}
  - {type: GpuFault, text: "Abort was called at"}
  - {type: GpuFault, text: _ERROR_DEVICE_LOST, match: '/^(level_zero .+)/'}
  - {type: CUDAError, text: "BLAS error", match: '/^((?:roc|hip)BLAS error\b.+)/'}
  - {type: CUDAError, text: " error", match: '/^(?:Failed: |GPU\w+: )?((?:CUDA|Cuda|HIP|ROCm) (?:[Rr]untime )?error\b.+)/', effect: survivable}
  - {type: CUDAError, text: "Cuda failure", match: '/NCCL WARN (Cuda failure .+)/', effect: survivable}

  # Native code
  - {type: CheckFailed, text: "Check failed: "}
  # The pattern has libc's quotes. A CUDA kernel's assertion uses others, and Python raises it later.
  - {type: CheckFailed, text: "' failed", match: "/^\\S+: \\S+:\\d+: .*(Assertion `.+' failed)/"}
  - {type: CheckFailed, text: GGML_ASSERT, match: '/(GGML_ASSERT[(:].+)/'}
  - {type: Panic, text: panicked at, match: "/^(thread '.{0,100}' (?:\\(\\d+\\) )?panicked at .+)/", effect: survivable}
  - {type: LLVMError, text: "LLVM ERROR: ", match: "/^LLVM ERROR: (.+)/"}
  - {type: HeapCorruption, text: "(): invalid ", match: '/^((?:free|malloc|realloc|munmap_chunk)\(\): .+)/'}
  - {type: HeapCorruption, text: corrupt, match: '/^(double free or corruption.*|corrupted (?:size|double).+|malloc\(\): .+)/'}
  - {type: OpenMPError, text: "OMP: Error #"}
  - {type: OpenMPError, text: "libgomp: Thread creation failed"}

  # Loaders, shells and command lines
  - {type: LoaderError, text: error, match: '/^\S+: ((?:symbol lookup error|error while loading shared libraries): .+)/'}
  - {type: ModuleNotFoundError, text: No module named, match: '/^\S*python[\d.]*: (No module named .+)/'}
  - {type: FileNotFoundError, text: "can't open file", match: "/^\\S*python[\\d.]*: (can't open file .+)/"}
  - {type: CommandNotFound, text: command not found, match: '/^\S+: (?:line \d+: )?(\S+: command not found)$/', effect: survivable}
  - type: UsageError
    text: ": error: "
    match: '/^[\w.-]+(?: [\w.-]+){0,2}: error: ((?:unrecognized |the following )?argument.+)/'
  - {type: OSError, text: "error while attempting to bind", match: '/(\[Errno \d+\] .+)/'}
  - {type: OSError, text: "Disk quota exceeded", match: '/^(\S+: .*Disk quota exceeded.*)/', effect: survivable}
  - {type: OSError, text: "No space left on device", match: '/^(\S+: .*No space left on device.*)/', effect: survivable}

  # A compiler's first error is added to the exception of a failed build.
  - type: CompilerError
    text: "error"
    match: '/(?<!\S)(\S+\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp|hip|inl|ptx)(?::\d+|\(\d+\)|, line \d+)[:;\d]* (?:(?:fatal |catastrophic )?error|fatal) *: .+)/'
    effect: survivable
  - type: CompilerError
    text: "fatal"
    match: '/^(?:\S*\/)?((?:nvcc|ptxas|cc1plus|gcc|g\+\+|c\+\+|clang\S*):? fatal(?: error)? *: .+)/'
    effect: survivable
  - {type: CompilerError, text: "ld: ", match: '/^(\S*ld: (?:cannot find|error:|.*undefined reference) .+)/', effect: survivable}
  - {type: CompilerError, text: ": not found", match: '/^\S*sh: \d+: (\S*(?:nvcc|hipcc|gcc|\+\+): not found)/', effect: survivable}

  # A program prints these while it waits for what may never come.
  - {type: PlacementGroupPending, text: Waiting for creating a placement group, effect: waiting}
  - {type: ResourcesPending, text: No available node types can fulfill resource request, effect: waiting}
  - {type: ResourcesPending, text: resource request cannot be scheduled right now, match: "/(The following .+)/", effect: waiting}
