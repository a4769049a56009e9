#include "json_writer.hpp"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <arrow/util/ree_util.h>
#include <arrow/util/utf8.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace nb
{

using arrow::Type;

template <typename Derived> static const Derived &as(const arrow::Array &array)
{
    return static_cast<const Derived &>(array);
}

static std::string_view bytes_at(const arrow::Array &array, int64_t index)
{
    if (arrow::is_binary_like(array.type_id()))
        return as<arrow::BinaryArray>(array).GetView(index);
    if (arrow::is_large_binary_like(array.type_id()))
        return as<arrow::LargeBinaryArray>(array).GetView(index);
    if (arrow::is_binary_view_like(array.type_id()))
        return as<arrow::BinaryViewArray>(array).GetView(index);
    return as<arrow::FixedSizeBinaryArray>(array).GetView(index);
}

/* Older writers of Parquet mark no text as such, so bytes are text if they can be. Any others, such
 * as an image, shrink to one that is not UTF-8, which is refused only if it is read. */
static std::string_view text_or_invalid(std::string_view bytes)
{
    arrow::util::InitializeUTF8();
    return arrow::util::ValidateUTF8(bytes) ? bytes : "\xff";
}

void json_writer::write_string(std::string_view string)
{
    static const char digits[] = "0123456789abcdef";
    auto needs_escape = [](unsigned char byte) {
        return byte < ' ' || byte == '"' || byte == '\\';
    };
    text += '"';
    for (auto at = string.begin(); at != string.end() && text.size() <= max_bytes;) {
        auto special = std::find_if(at, string.end(), needs_escape);
        text.append(at, special);
        if (special == string.end())
            break;
        if (*special == '\n')
            text += "\\n";
        else if (*special >= ' ')
            text += {'\\', *special};
        else
            text += {'\\', 'u', '0', '0', digits[*special >> 4], digits[*special & 15]};
        at = special + 1;
    }
    text += '"';
}

/* As Python does, since a template renders 2.0 and 2 differently. */
template <typename Number> void json_writer::write_number(Number number)
{
    char digits[32];
    std::string_view written(digits, std::to_chars(digits, std::end(digits), number).ptr);
    if (std::isnan(number))
        written = "NaN";
    else if (std::isinf(number))
        written = number > 0 ? "Infinity" : "-Infinity";
    text += written;
    if (std::is_floating_point_v<Number> &&
        written.find_first_not_of("-0123456789") == written.npos)
        text += ".0";
}

template <typename Array>
void json_writer::write_number_at(const arrow::Array &array, int64_t index)
{
    write_number(as<Array>(array).Value(index));
}

template <typename Array> void json_writer::write_list(const arrow::Array &array, int64_t index)
{
    const Array &lists = as<Array>(array);
    text += '[';
    for (int64_t i = 0; i < lists.value_length(index) && text.size() <= max_bytes; i++) {
        text += i > 0 ? "," : "";
        write(*lists.values(), lists.value_offset(index) + i);
    }
    text += ']';
}

/* A struct has the keys of all objects in its column, with null for those that this one lacked. A
 * key of the type null had a value in none of them, so it is there because null was written. */
void json_writer::write_struct(const arrow::StructArray &array, int64_t index)
{
    const char *separator = "";
    text += '{';
    for (int i = 0; i < array.num_fields(); i++) {
        const arrow::Array &member = *array.field(i);
        if (member.IsNull(index) && member.type_id() != Type::NA)
            continue;
        text += std::exchange(separator, ",");
        write_string(array.type()->field(i)->name());
        text += ':';
        write(member, index);
    }
    text += '}';
}

void json_writer::write_map(const arrow::MapArray &array, int64_t index)
{
    text += '{';
    for (int64_t i = 0; i < array.value_length(index) && text.size() <= max_bytes; i++) {
        json_writer key = {.text = {}, .max_bytes = max_bytes};
        key.write(*array.keys(), array.value_offset(index) + i);
        text += i > 0 ? "," : "";
        if (key.text.starts_with('"'))
            text += key.text;
        else
            write_string(key.text);
        text += ':';
        write(*array.items(), array.value_offset(index) + i);
    }
    text += '}';
}

/* `datasets` stores values of mixed types as JSON. */
void json_writer::write_extension(const arrow::ExtensionArray &array, int64_t index)
{
    if (array.extension_type()->extension_name() == "arrow.json")
        text += bytes_at(*array.storage(), index);
    else
        write(*array.storage(), index);
}

void json_writer::write(const arrow::Array &array, int64_t index)
{
    if (array.IsNull(index)) {
        text += "null";
        return;
    }
    switch (array.type_id()) {
    case Type::BOOL:
        text += as<arrow::BooleanArray>(array).Value(index) ? "true" : "false";
        return;
    case Type::INT8:
        return write_number_at<arrow::Int8Array>(array, index);
    case Type::INT16:
        return write_number_at<arrow::Int16Array>(array, index);
    case Type::INT32:
        return write_number_at<arrow::Int32Array>(array, index);
    case Type::INT64:
        return write_number_at<arrow::Int64Array>(array, index);
    case Type::UINT8:
        return write_number_at<arrow::UInt8Array>(array, index);
    case Type::UINT16:
        return write_number_at<arrow::UInt16Array>(array, index);
    case Type::UINT32:
        return write_number_at<arrow::UInt32Array>(array, index);
    case Type::UINT64:
        return write_number_at<arrow::UInt64Array>(array, index);
    case Type::HALF_FLOAT:
        return write_number(
            arrow::util::Float16::FromBits(as<arrow::HalfFloatArray>(array).Value(index))
                .ToFloat());
    case Type::FLOAT:
        return write_number_at<arrow::FloatArray>(array, index);
    case Type::DOUBLE:
        return write_number_at<arrow::DoubleArray>(array, index);

    case Type::STRING:
    case Type::LARGE_STRING:
    case Type::STRING_VIEW:
        return write_string(bytes_at(array, index));
    case Type::BINARY:
    case Type::LARGE_BINARY:
    case Type::BINARY_VIEW:
    case Type::FIXED_SIZE_BINARY:
        return write_string(text_or_invalid(bytes_at(array, index)));

    case Type::LIST:
        return write_list<arrow::ListArray>(array, index);
    case Type::LARGE_LIST:
        return write_list<arrow::LargeListArray>(array, index);
    case Type::LIST_VIEW:
        return write_list<arrow::ListViewArray>(array, index);
    case Type::LARGE_LIST_VIEW:
        return write_list<arrow::LargeListViewArray>(array, index);
    case Type::FIXED_SIZE_LIST:
        return write_list<arrow::FixedSizeListArray>(array, index);
    case Type::STRUCT:
        return write_struct(as<arrow::StructArray>(array), index);
    case Type::MAP:
        return write_map(as<arrow::MapArray>(array), index);
    case Type::EXTENSION:
        return write_extension(as<arrow::ExtensionArray>(array), index);

    case Type::DICTIONARY: {
        const auto &encoded = as<arrow::DictionaryArray>(array);
        return write(*encoded.dictionary(), encoded.GetValueIndex(index));
    }
    case Type::RUN_END_ENCODED:
        return write(*as<arrow::RunEndEncodedArray>(array).values(),
                     arrow::ree_util::FindPhysicalIndex(*array.data(), index, array.offset()));
    case Type::SPARSE_UNION: {
        const auto &choices = as<arrow::SparseUnionArray>(array);
        return write(*choices.field(choices.child_id(index)), index);
    }
    case Type::DENSE_UNION: {
        const auto &choices = as<arrow::DenseUnionArray>(array);
        return write(*choices.field(choices.child_id(index)), choices.value_offset(index));
    }
    default: /* decimals, dates, times and durations */
        std::string printed = array.GetScalar(index).ValueOrDie()->ToString();
        if (arrow::is_decimal(array.type_id()))
            text += printed;
        else
            write_string(printed);
    }
}

} // namespace nb
