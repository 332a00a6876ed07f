# Scopes: lists of references to kill, each of one task. They hold no array, so they never delay the collector.

struct Scope
    parent::Union{Scope,Nothing}
    references::ReferenceList
    kept::Set{UInt64}
    "A finalizer borrows whichever task it interrupts, and that task's scopes are not its own."
    in_finalizer::Bool
end

const SCOPE_KEY = :ebbpool_scope

function current_scope()::Union{Scope,Nothing}
    innermost = get(task_local_storage(), SCOPE_KEY, nothing)::Union{Scope,Nothing}
    return innermost !== nothing && innermost.in_finalizer == GC.in_finalizer() ? innermost : nothing
end

within(work::F, inner::Union{Scope,Nothing}) where {F} = task_local_storage(work, SCOPE_KEY, inner)

function add_to_scope(array::A)::A where {A<:PoolArray}
    innermost = current_scope()
    innermost === nothing || push!(innermost.references, array.reference)
    return array
end

function leave(inner::Scope)::Nothing
    doomed = filter!(inner.references.items) do reference
        reference.handle in inner.kept || return true
        inner.parent === nothing || push!(inner.parent.references, reference)
        return false
    end
    kill_all!(doomed)
end

"""
    scope(f)

Call `f()`, and then free every array and view that this task made meanwhile, also if `f` throws. What `f` returns is
spared, as if by [`keep`](@ref). Scopes nest. Another task's arrays are not affected, even if `f` started it.

```julia
result = Ebbpool.scope() do
    temporary = PoolArray([1, 2, 3])
    copy(temporary)
end
```
"""
function scope(f::F) where {F}
    inner = Scope(current_scope(), ReferenceList(), Set{UInt64}(), GC.in_finalizer())
    # An interrupt may come only while the scope is wholly open.
    return disable_sigint() do
        try
            within(() -> reenable_sigint(() -> keep(f())), inner)
        finally
            leave(inner)
        end
    end
end

"""
    @scoped function f(arguments...) ... end
    @scoped f(arguments...) = ...

Run each call of the function in a [`scope`](@ref). What it returns is kept.
"""
macro scoped(definition::Any)
    is_signature(head::Any)::Bool =
        Meta.isexpr(head, :call) || Meta.isexpr(head, (:where, :(::))) && is_signature(head.args[1])
    if !(Meta.isexpr(definition, :function, 2) || Meta.isexpr(definition, :(=)) && is_signature(definition.args[1]))
        throw(ArgumentError("@scoped goes before the definition of a function. For a block, use `Ebbpool.scope() do`"))
    end
    signature, body = definition.args
    scoped = Expr(:function, signature, Expr(:block, __source__, Expr(:call, scope, Expr(:->, :(()), body))))
    return :(Base.@__doc__ $(esc(scoped)))
end

"""
    keep(value; always = false) -> value

Spare the arrays in `value` from the innermost [`scope`](@ref), which hands them to the one around it. With `always`, spare
them from all of this task's scopes, as a cache needs.

It looks inside collections, the fields of any structure, and closures, but not inside types or modules.
"""
function keep(value::T; always::Bool=false)::T where {T}
    innermost = current_scope()
    (innermost === nothing || isbits(value)) && return value
    !always && isempty(innermost.references.items) && return value
    each_array(value) do array
        level = innermost
        while level !== nothing
            push!(level.kept, array.reference.handle)
            level = always ? level.parent : nothing
        end
    end
    return value
end

"These hold no array, or lead to the whole program and are not data that a value holds."
const Opaque = Union{String,Symbol,Module,Type,Core.TypeName,Method,Core.MethodInstance,Core.CodeInstance,Pool}

"Follows references as the collector does, so no method of the value's own runs."
function each_array(visit::F, root::Any)::Nothing where {F}
    # An `IdSet` takes several times as long.
    pending, seen = Any[root], IdDict{Any,Nothing}()
    while !isempty(pending)
        value = pop!(pending)
        (isbits(value) || value isa Opaque) && continue
        if ismutable(value)
            haskey(seen, value) && continue
            seen[value] = nothing
        end
        if value isa PoolArray
            visit(value)
            push!(pending, value.owner)
        elseif value isa Union{Memory,Core.SimpleVector}
            push_elements!(pending, value)
        else
            # A task's other fields lead to the scheduler's queues.
            push_fields!(pending, value, value isa Task ? (:code, :result) : 1:nfields(value))
        end
    end
    return nothing
end

function push_elements!(pending::Vector{Any}, items::Union{Memory,Core.SimpleVector})::Nothing
    (isbitstype(eltype(items)) || Base.isbitsunion(eltype(items))) && return nothing
    foreach(index -> isassigned(items, index) && push!(pending, items[index]), eachindex(items))
end

function push_fields!(pending::Vector{Any}, @nospecialize(value::Any), fields::Union{Tuple,UnitRange})::Nothing
    for field in fields
        isdefined(value, field) && push!(pending, getfield(value, field))
    end
end

"""
    workspace(f, T, dims...; pool = default_pool(), stream = nothing)

Return `f(array)` for a new, uninitialized `PoolArray{T}`, which is freed afterwards, also if `f` throws.
"""
function workspace(f::F, ::Type{T}, dims::Union{Integer,Tuple{Vararg{Integer}}}...; options...) where {F,T}
    return disable_sigint() do
        array = PoolArray{T}(undef, dims...; options...)
        try
            reenable_sigint(() -> f(array))
        finally
            unsafe_free!(array)
        end
    end
end
