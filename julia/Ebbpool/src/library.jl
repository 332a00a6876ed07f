# Finding libebbpool, and calling it.

const LIBRARY_NAME = "libebbpool.$(Libdl.dlext)"
const CHECKOUT_TARGET = normpath(@__DIR__, "..", "..", "..", "target")
const HOW_TO_BUILD = "Build it with `cargo build --release -p ebbpool-c` in a checkout of ebbpool, and set " *
                     "EBBPOOL_LIBRARY to the path of target/release/$LIBRARY_NAME"

"The functions that `@unchecked` has named, and their addresses once the library is loaded."
const FUNCTION_NAMES = Symbol[]
const FUNCTIONS = Ptr{Cvoid}[]

function open_library(target::String=CHECKOUT_TARGET)::Ptr{Cvoid}
    chosen = get(ENV, "EBBPOOL_LIBRARY", "")
    if !isempty(chosen)
        try
            return Libdl.dlopen(chosen)
        catch cause
            error("EBBPOOL_LIBRARY=$chosen cannot be loaded: $(sprint(showerror, cause))\n$HOW_TO_BUILD")
        end
    end
    found = Libdl.dlopen(LIBRARY_NAME; throw_error=false)
    found === nothing || return found
    for profile in ("release", "debug")
        path = joinpath(target, profile, LIBRARY_NAME)
        isfile(path) && return Libdl.dlopen(path)
    end
    error("$LIBRARY_NAME is neither on the loader's path nor under $target. $HOW_TO_BUILD")
end

function load_library()::Nothing
    library = open_library()
    addresses = map(FUNCTION_NAMES) do name
        address = Libdl.dlsym(library, name; throw_error=false)
        address === nothing && error("$(Libdl.dlpath(library)) is too old, or is not ebbpool's: it has no $name. $HOW_TO_BUILD")
        address
    end
    copy!(FUNCTIONS, addresses)
    return nothing
end

"""
`@ccall` for a function of the library.

Every call is `gc_safe`. Nearly any can wait for another thread, which may be in a hook that collects, and a collection
waits for every thread that is not marked so.
"""
macro unchecked(signature::Expr)
    call, result = signature.args
    name, arguments... = call.args
    name in FUNCTION_NAMES || push!(FUNCTION_NAMES, name)
    address = Expr(:$, :(FUNCTIONS[$(findfirst(==(name), FUNCTION_NAMES))]))
    return esc(:(@ccall gc_safe = true $address($(arguments...))::$result))
end

"Calls a function that returns a status, and throws if it failed."
macro checked(call::Expr)
    return esc(:(check(@unchecked $call::Cint)))
end

"Room for a structure of the library's whose fields, all of 64 bits, have these names."
report(::NTuple{N,Symbol}) where {N} = Ref(ntuple(_ -> UInt64(0), Val(N)))

"The size of a `report`."
report_size(::Ref{T}) where {T} = sizeof(T)

"A number that the library may not have."
optional(value::UInt64)::Union{Int,Nothing} = value == typemax(UInt64) ? nothing : value % Int
