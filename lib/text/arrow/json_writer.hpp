/* Arrow's values as the JSON that they were made from. */
#pragma once

#include <arrow/type_fwd.h>

#include <string>
#include <string_view>

namespace nb
{

struct json_writer {
    std::string text;
    /* Writing stops soon after the text passes this. A few bytes of a file can stand for any amount
     * of JSON, as a list of 2^31 nulls does. */
    size_t max_bytes;

    /* The array must have been validated. */
    void write(const arrow::Array &array, int64_t index);
    void write_string(std::string_view string);

  private:
    template <typename Number> void write_number(Number number);
    template <typename Array> void write_number_at(const arrow::Array &array, int64_t index);
    template <typename Array> void write_list(const arrow::Array &array, int64_t index);
    void write_struct(const arrow::StructArray &array, int64_t index);
    void write_map(const arrow::MapArray &array, int64_t index);
    void write_extension(const arrow::ExtensionArray &array, int64_t index);
};

} // namespace nb
